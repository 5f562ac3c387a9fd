"""Communicator.broadcast_named."""
