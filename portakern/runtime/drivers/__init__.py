"""Drivers find devices, load binaries and launch them, all through the protocol in `base`. None knows any op."""
