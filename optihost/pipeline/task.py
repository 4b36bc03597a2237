"""`Task`: a caller's options, resolved once into what each step of the road reads."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from optihost.errors import InputError, require_modules
from optihost.hooks import Role
from optihost.io.formats import outputs
from optihost.io.formats.outputs import Format
from optihost.pipeline.clock import Clock
from optihost.pipeline.options import (
    RECORDS,
    Checks,
    Conversion,
    Measuring,
    Options,
    Pipeline,
    Selection,
    Source,
    declarations,
    flag_of,
)
from optihost.pipeline.plan import Imported, Plan
from optihost.pipeline.plugins import with_role


class Task(NamedTuple):
    source: Source
    selection: Selection
    pipeline: Pipeline
    conversion: Conversion
    checks: Checks
    measuring: Measuring
    output: Format
    clock: Clock
    done: frozenset[str] = frozenset()
    """If the model is itself a result, the plugins that have had their turn on it."""
    imported: Imported | None = None
    """And those that were imported for it, whose files may have gone since."""
    kept_plan: Plan | None = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any], output: Format = outputs.AS_READ) -> "Task":
        """`output` is the format that the destination's name asks for. Raises InputError for a bad option."""
        options = Options._of(keywords)
        if output is outputs.AS_READ and options.convert:
            output = outputs.converted_for(options.target)
        elif output is outputs.AS_READ and (options.as_graph or options.as_saved_model):
            output = outputs.GRAPH if options.as_graph else outputs.SAVED_MODEL
        if output.converter and keywords.get("target", output.converter.target) != output.converter.target:
            raise InputError(
                f"{output.name} needs the target {output.converter.target}, not {keywords['target']}. Leave it out."
            )
        source, selection, pipeline, conversion, checks, measuring = (_record(kind, options) for kind in RECORDS)
        clock = Clock(options.deadline, options.cancel)
        return cls(source, selection, pipeline, conversion, checks, measuring, output, clock).writing(output)

    @property
    def plan(self) -> Plan:
        """What runs. Unless a plan is kept, this loads the plugins and checks every name and setting."""
        converts = self.output.converter is not None
        return self.kept_plan or Plan(self.pipeline, self.clock, self.done, converts=converts, imported=self.imported)

    def planned(self) -> "Task":
        """With its plan kept, so that the plugins are loaded once for all later steps and variants."""
        return self._replace(kept_plan=self.plan)

    @property
    def needs_values(self) -> bool:
        """Whether the result takes in the values of a separate checkpoint."""
        return self.pipeline.freeze or self.output.holds is outputs.Holds.SAVED_MODEL

    def check_fits(self, output: Format) -> None:
        """Raises InputError for an option that the format has no place for."""
        taken = output.converter.options if output.converter else ()
        for name in declarations(Conversion):
            if getattr(self.conversion, name) and name not in taken and output is not outputs.AS_READ:
                [owner] = (each for each in outputs.FORMATS if each.converter and name in each.converter.options)
                raise InputError(f"{flag_of(name)} is for a {owner.suffix} file, and cannot go into {output.name}")
        if self.pipeline.warmup_requests and output not in (outputs.AS_READ, outputs.SAVED_MODEL):
            raise InputError(f"--warmup-requests is for a SavedModel, and cannot go into {output.name}")

    def writing(self, output: Format) -> "Task":
        """With all that follows from the format. Raises InputError if its converter is not installed."""
        self.check_fits(output)
        pipeline, converter = self.pipeline, output.converter
        if converter:
            require_modules(f"writing {output.name}", converter.extra, *converter.modules)
            pipeline = dataclasses.replace(pipeline, target=converter.target, freeze=True)
        if self.conversion.fused_lstm:
            pipeline = dataclasses.replace(pipeline, enable=(*pipeline.enable, *with_role(Role.KEEPS_STATE)))
        return self._replace(pipeline=pipeline, output=output)

    def variant(self, **options: Any) -> "Task":
        """A task for another run within this one, such as that which makes the model to verify against."""
        records: dict[str, Any] = {}
        for field, record in self._asdict().items():
            if isinstance(record, RECORDS) and (own := options.keys() & declarations(record)):
                records[field] = dataclasses.replace(record, **{key: options.pop(key) for key in own})
        return self._replace(**records, **options)


def _record(kind: type, options: Options) -> Any:
    return kind(**{name: getattr(options, name) for name in declarations(kind)})
