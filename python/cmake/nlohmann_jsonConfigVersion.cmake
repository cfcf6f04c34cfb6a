# The build requirements in pyproject.toml set the version.
set(PACKAGE_VERSION_COMPATIBLE TRUE)
