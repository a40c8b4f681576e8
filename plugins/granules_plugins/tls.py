"""The TLS of a broker's client."""

import ssl


def client_context(
    ca_file: str | None, cert_file: str | None, key_file: str | None
) -> ssl.SSLContext:
    """It checks the server's certificate and name. A `ValueError` names a file that is no use."""
    files = f"ca_file {ca_file}"
    try:
        context = ssl.create_default_context(cafile=ca_file)
        if cert_file:
            files = f"cert_file {cert_file} with its key"
            context.load_cert_chain(cert_file, key_file, password="")  # so that it never prompts
    except OSError as error:
        raise ValueError(f"{files}: {error.strerror}") from None
    return context
