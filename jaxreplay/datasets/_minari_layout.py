"""The names in a Minari data set that its reader and `save` must agree on."""

MAIN_FILE = "main_data.hdf5"
METADATA_FILE = "metadata.json"

COLUMNS = ("observations", "actions", "rewards", "terminations", "truncations")
EXTRAS_COLUMN = "infos/extras"
# The entries of the metadata that describe the columns' spaces.
SPACE_KEYS = {"observations": "observation_space", "actions": "action_space"}

# The entry of the metadata in which `save` notes what Minari has no place for, and its version.
SAVE_NOTES_KEY = "jaxreplay"
SAVE_NOTES_VERSION = 1

# The entries of the metadata that are about the files, and so are untrue of a copy.
KEYS_ABOUT_FILES = {
    "total_episodes",
    "total_steps",
    "data_format",
    "jpeg_encoding",
    "minari_version",
    "dataset_size",
    "dataset_id",
    SAVE_NOTES_KEY,
}
