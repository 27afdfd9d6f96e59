"""A certificate authority made for one test run."""

from types import SimpleNamespace

import trustme


def make_certificates(folder):
    """Paths of PEM files: `ca`, and `cert` and `key` under `server` (for 127.0.0.1) and `client`."""
    authority = trustme.CA()
    files = SimpleNamespace(ca=folder / "ca.pem")
    authority.cert_pem.write_to_path(files.ca)
    for role, name in (("server", "127.0.0.1"), ("client", "robot.test")):
        issued = authority.issue_cert(name)
        pair = SimpleNamespace(cert=folder / f"{role}.pem", key=folder / f"{role}.key")
        issued.cert_chain_pems[0].write_to_path(pair.cert)
        issued.private_key_pem.write_to_path(pair.key)
        setattr(files, role, pair)
    return files
