"""The runs whose code the user has named in this process.

A spec that is read from a store has no code. It can be executed only as the trusted spec with the
same id, which came from the user's own file or objects.
"""

from colorscout.config.run import RunSpec

_trusted_specs: dict[str, RunSpec] = {}


def trust_spec(spec: RunSpec) -> None:
    """Register a bound spec, and those that it starts from."""
    for run in (spec, *spec.iter_ancestors()):
        if run.binding and any(component.code for component in run.components):
            _trusted_specs[run.id] = run


def get_trusted_spec(run_id: str) -> RunSpec | None:
    """Return the trusted spec with the id `run_id`, or None."""
    return _trusted_specs.get(run_id)
