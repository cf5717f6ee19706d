// Gives the plain HTML of one workbench its behaviours: selecting layers, sorting and picking runs, and copying code.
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
      const clicked = target.closest?.("[data-select], [data-sort], [data-pick], .wb-copy");
      if (!clicked || !el.closest(".wb")?.contains(clicked)) return;
      if (clicked.matches(".wb-copy")) copy(clicked);
      else model.send({ ...clicked.dataset });
    };
    document.addEventListener("click", listener);
    return () => document.removeEventListener("click", listener);
  },
};
