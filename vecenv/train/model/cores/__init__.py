"""The recurrent cores."""
