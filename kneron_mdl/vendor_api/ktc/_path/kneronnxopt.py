"""Replaces itself with the interface, in a process that the script has started."""

if __name__ == "kneronnxopt":
    from kneron_mdl.vendor_api.ktc.launcher import install

    install()
