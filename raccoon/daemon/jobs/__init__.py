"""Running jobs: keeping what their hosts do in step with what is committed."""
