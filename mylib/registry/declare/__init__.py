"""`fused_op`, its decorators, and the catalog of the ops that they made."""
