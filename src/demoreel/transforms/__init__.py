"""What is done to the values of a batch, and the statistics that it rests on."""
