"""Write a pack that holds a frozen encoder's features in place of frames."""
