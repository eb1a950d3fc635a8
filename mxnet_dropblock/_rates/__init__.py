"""The schedules that change the drop rate, and the clocks and the handler that step them."""
