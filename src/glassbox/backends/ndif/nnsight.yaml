# Stands in for the user's own nnsight settings, so that a key saved there is never read.
APP:
  PYMOUNT: false
  REMOTE_LOGGING: false
