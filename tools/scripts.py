"""Any method's script, by name."""

import baselines
import ddpm
import gan
import metrics
import vae
from beyond import continuous, edit, plus, published
from support import runs
from support.errors import InputError
from support.flags import Values

OURS = {"vae": vae.SCRIPT, "gan": gan.SCRIPT, "ddpm": ddpm.SCRIPT, "edit": edit.SCRIPT}
BEYOND = {"published": published, "plus": plus}


def of_run(settings: Values) -> metrics.Script:
    method, model = settings["method"], settings["model"]
    if model == "continuous":
        return continuous.script(method)
    if method == "proregen":
        return OURS[model]
    return BEYOND.get(method, baselines).script(method, model)


def named(name: str, values: Values) -> metrics.Script:
    """`values` are its flags, which choose among the methods of a file that has several."""
    if name == "baselines":
        return baselines.script(*runs.method_and_model(values, baselines.METHODS))
    if name in BEYOND:
        return BEYOND[name].script(*runs.method_and_model(values, [name]))
    if name == "continuous":
        return continuous.script(values.get("method"))
    if name not in OURS:
        raise InputError(
            f"there is no script {name!r}. Use {', '.join(OURS)}, baselines, plus or published."
        )
    return OURS[name]
