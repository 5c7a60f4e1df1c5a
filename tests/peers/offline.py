"""Keep the peers off the network. Import this before them: they read these variables as they load."""

import os

os.environ.update(HF_HUB_OFFLINE="1", NO_GCE_CHECK="true", AWS_EC2_METADATA_DISABLED="true")
