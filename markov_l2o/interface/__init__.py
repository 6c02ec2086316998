"""What users write problems and algorithms on."""
