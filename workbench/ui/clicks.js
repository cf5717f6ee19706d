// Gives the plain HTML of one workbench its two behaviours: selecting layers, and copying code.
async function copy(button) {
  const code = button.parentElement.querySelector("pre");
  getSelection().selectAllChildren(code);
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    // Pages served over plain HTTP have no clipboard API.
    button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl+C";
  }
  setTimeout(() => (button.textContent = "Copy"), 2000);
}

export default {
  render({ model, el }) {
    const listener = ({ target }) => {
      const clicked = target.closest?.("[data-select], .wb-copy");
      if (!clicked || !el.closest(".wb")?.contains(clicked)) return;
      if (clicked.dataset.select) model.send({ select: clicked.dataset.select });
      else copy(clicked);
    };
    document.addEventListener("click", listener);
    return () => document.removeEventListener("click", listener);
  },
};
