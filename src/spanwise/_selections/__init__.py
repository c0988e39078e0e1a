"""What the operations on selected keys share: chunks of rows, lists of keys, and sums of the keys' gradients."""
