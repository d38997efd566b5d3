"""What a run may add to the step, from outside it: several learners, and models as opponents."""
