"""The values that a model is run on: supplied by the user, or drawn from a seed to suit what the model does with them."""

from optihost.verification.inputs.supplied import read_supplied as read_supplied
