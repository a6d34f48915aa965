"""Components as a user would write them. The tests run each."""
