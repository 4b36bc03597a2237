"""Changes to a model's interface: cutting it at inner tensors, resizing its inputs and renaming its ends."""
