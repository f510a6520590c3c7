"""The parts of dataset.py. A script holds only the readers that its sources need."""
