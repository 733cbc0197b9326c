"""Volume rendering: occupancy, marching and compositing."""
