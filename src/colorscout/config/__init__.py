"""Settings: tasks, models, recipes, dopesheets, scouts and run ids. It imports no torch."""
