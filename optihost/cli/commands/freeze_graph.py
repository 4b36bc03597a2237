"""`optihost freeze_graph`."""

from typing import Any

import click

from optihost.cli import helping
from optihost.cli.commands.transform import old_flag, old_switch, perform


@click.command("freeze_graph", cls=helping.Command)
@old_flag("input_graph", default="", metavar="FILE", help="A binary or text GraphDef.")
@old_flag("input_meta_graph", default="", metavar="FILE", help="Or a .meta file.")
@old_flag("input_saved_model_dir", default="", metavar="DIR", help="Or a SavedModel.")
@old_flag("saved_model_tags", default="serve", metavar="A,B", help="The SavedModel's meta graph.")
@old_flag("input_checkpoint", default="", metavar="PREFIX", help="The variables' values.")
@old_flag("input_saver", default="", metavar="FILE", help="A SaverDef that names the saver to restore with.")
@old_flag("output_graph", required=True, metavar="FILE", help="Where to write the binary GraphDef.")
@old_flag("output_node_names", default="", metavar="A,B", help="Nodes that will be fetched.")
@old_flag("initializer_nodes", default="", metavar="A,B", help="Nodes to keep, to be run before first use.")
@old_flag("variable_names_whitelist", default="", metavar="A,B", help="Freeze only these variables.")
@old_flag("variable_names_denylist", default="", metavar="A,B", help="Leave these variables as they are.")
@old_flag("variable_names_blacklist", default="", hidden=True)
@old_switch("clear_devices", True, "Remove the nodes' devices.")
@old_switch("input_binary", False, "Has no effect: the input's format is detected.")
@old_flag("checkpoint_version", hidden=True)
@old_flag("restore_op_name", hidden=True)
@old_flag("filename_tensor_name", hidden=True)
@click.option("-q", "--quiet", is_flag=True, help="Print only warnings and errors.")
def command(output_graph: str, quiet: bool, **flags: Any) -> None:
    """Run a command line of TensorFlow's freeze_graph."""
    from optihost.transform.freezing import run

    flags["variable_names_denylist"] += f",{flags.pop('variable_names_blacklist')}"
    for unused in ("input_binary", "checkpoint_version", "restore_op_name", "filename_tensor_name"):
        del flags[unused]
    perform(lambda: run(**flags), output_graph, False, quiet)
