"""Keep the storage clients away from the user's credentials, from metadata addresses and from usage reports."""

import os

_THEIRS = ("AWS_", "BOTO_", "FSSPEC_", "GCE_", "GCSFS_", "GOOGLE_", "HF_", "HUGGING", "S3FS_", "STORAGE_EMULATOR_")


def is_inherited(name):
    """Whether a client would take a setting of the user's from this variable."""
    return name.startswith(_THEIRS) or name == "TRANSFORMERS_OFFLINE" or name.lower().endswith("_proxy")


def isolating_variables(folder):
    """`folder` is empty, and stands in for each place where a client looks for credentials."""
    absent = str(folder / "absent")
    return {
        "AWS_CONFIG_FILE": absent,
        "AWS_SHARED_CREDENTIALS_FILE": absent,
        "AWS_EC2_METADATA_DISABLED": "true",
        "BOTO_CONFIG": absent,
        "CLOUDSDK_CONFIG": absent,
        "DO_NOT_TRACK": "1",  # heeded by gcsfs and huggingface_hub
        "FSSPEC_CONFIG_DIR": absent,
        "FSSPEC_GCS_TOKEN": "anon",  # or gcsfs would try ~/.gcs_tokens
        "HF_HOME": str(folder / "huggingface"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_XET": "1",
        "NETRC": absent,
        "NO_GCE_CHECK": "true",
        "NO_PROXY": "*",
    }


def isolated_environment(folder, *stores):
    """The whole environment for a new process that is to reach `stores` and nothing else."""
    environment = {name: value for name, value in os.environ.items() if not is_inherited(name)}
    for variables in (isolating_variables(folder), *(store.environment for store in stores)):
        environment |= variables
    return environment
