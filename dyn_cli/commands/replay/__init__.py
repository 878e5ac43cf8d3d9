"""`dyn replay`: a trace, on a virtual clock, through the real router and scheduler."""
