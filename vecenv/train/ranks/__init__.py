"""The processes of a torchrun job, which train one policy. A run on its own is a job of one."""
