"""peft's LoRA adapters, merged into their base as its weights are read. peft itself is never imported.

`settings` checks an adapter's config. `stored` and `loaded` turn its file, or a model that holds it, into the
`changes` that `merging` applies to the base. `opening` finds the base of an adapter's folder or Hub id.
"""
