"""transformers models, in two forms.

A model that is compressed from its files is a `skeleton` without weights. `source` opens it, `layers` and `experts`
describe it, `weight_loader` fills one block at a time, `runner` runs it so, and `wiring` traces a block's connections.

A model that the user holds has its weights, perhaps offloaded. `offload` reads and writes them and `sharing` finds
their ties. `loading` puts a checkpoint into such a model, `as_checkpoint` views it as one, `provenance` remembers
where it came from, and `fake_quant` makes it quantize its activations.
"""
