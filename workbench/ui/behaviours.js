// What one workbench does in the browser: it passes on clicks in its plain HTML, copies code and keeps its keys.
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

const ACTIVE = "[data-select], [data-cut], [data-sort], [data-run], [data-tab], .wb-copy";

export default {
  render({ model, el }) {
    const ending = new AbortController();
    const listen = (type, react) =>
      addEventListener(
        type,
        (event) => {
          const root = el.closest(".wb");
          if (event.target instanceof Element && root?.contains(event.target)) react(event, root);
        },
        { capture: true, signal: ending.signal },
      );

    listen("click", ({ target }) => {
      const clicked = target.closest(ACTIVE);
      if (clicked?.matches(".wb-copy")) copy(clicked);
      else if (clicked) model.send({ ...clicked.dataset });
    });

    // JupyterLab takes a key in a list or on a button for a shortcut, and Shift+Enter anywhere for running the cell
    // again. This attribute tells it not to, and must be on the control itself. Saving the notebook still works.
    listen("keydown", (event, root) => {
      const hasModifier = event.ctrlKey || event.metaKey;
      const key = event.key?.toLowerCase();
      event.target.toggleAttribute("data-lm-suppress-shortcuts", !(hasModifier && key === "s"));
      const isInField = event.target.matches("input[type=text], textarea") && !event.target.closest(".wb-yaml");
      const isAboutRecipe = root.querySelector(".wb-recipe")?.offsetParent;
      if (hasModifier && !event.altKey && (key === "z" || key === "y") && isAboutRecipe && !isInField) {
        event.preventDefault();
        model.send({ history: key === "y" || event.shiftKey ? "redo" : "undo" });
      }
    });

    el.classList.add("wb-script");
    model.send({ opened: "" });
    return () => ending.abort();
  },
};
