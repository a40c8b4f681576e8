"""The BSP cost model: measuring a runtime, and predicting a program's time."""
