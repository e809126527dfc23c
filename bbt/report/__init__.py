"""What a run shows of itself: its result, the held-out rows in brief, and `report.html`."""
