"""Running an algorithm on many problems: one capture of its step, replayed in torch or compiled to C."""
