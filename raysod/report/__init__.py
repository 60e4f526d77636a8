"""What people look at and other programs read: the report, plots and exports of a run."""
