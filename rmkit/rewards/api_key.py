"""The serving package imports ApiKey from here."""

from rmkit.endpoint import ApiKey as ApiKey
