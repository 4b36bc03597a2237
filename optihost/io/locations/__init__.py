"""Finding a model where it lies, and putting a result where it should go. The readers and writers see only local paths."""

from optihost.io.locations.destinations import check_destination as check_destination
from optihost.io.locations.destinations import existing as existing
from optihost.io.locations.destinations import is_stdout as is_stdout
from optihost.io.locations.destinations import publish as publish
from optihost.io.locations.destinations import reserve_stdout as reserve_stdout
from optihost.io.locations.noting import note_inputs as note_inputs
from optihost.io.locations.noting import note_model as note_model
from optihost.io.locations.sources import fetch_checkpoint as fetch_checkpoint
from optihost.io.locations.sources import localize as localize
from optihost.io.locations.sources import model_name as model_name
from optihost.io.locations.sources import repository_at as repository_at
from optihost.io.locations.urls import is_url as is_url
from optihost.io.locations.urls import name_of as name_of
