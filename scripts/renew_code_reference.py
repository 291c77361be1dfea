"""Stores the hash of the current training code as the reference. Run it through `make code-reference`."""

from s2l.config.code_identity import REFERENCE_PATH, get_code_hash

if __name__ == "__main__":
    REFERENCE_PATH.write_text(f"{get_code_hash()}\n")
    print(f"The reference is {get_code_hash()}. Commit s2l/config/{REFERENCE_PATH.name}.")
