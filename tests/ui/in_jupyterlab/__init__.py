"""The widget and the magic in a real JupyterLab. Being a package, these tests can share one and then end it."""
