"""Where the names that a stored checkpoint may hold are now."""

MOVED = {
    "granules.model.task:Message": "granules.model.context:Message",
    "granules.model.task:Upstream": "granules.model.context:Upstream",
    "granules.host.calibration": "granules.costmodel.calibration",
    "granules.host.costs": "granules.costmodel.formulas",
    "granules.host.forecast": "granules.costmodel.forecast",
}
