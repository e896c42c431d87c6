"""Measuring and filming a trained agent."""
