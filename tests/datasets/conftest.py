import minari

# Python 3.10 gets Minari 0.5.3. It reads what 0.5.4 writes, but for images, and refuses the number.
minari.supported_dataset_versions.add("0.5.4")
