import os

# Otherwise lightly asks its makers' server for updates as it is imported.
os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"
