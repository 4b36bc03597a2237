"""Changes or opens sizes that an input has fixed, if every node that they reach is known to treat them rightly."""

from optihost.models.surgery.resizing.inputs import Resized as Resized
from optihost.models.surgery.resizing.inputs import resize_inputs as resize_inputs
