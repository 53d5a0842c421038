"""Replaces itself with the interface, set up as in the parent process."""

if __name__ == "kp":
    from kneron_mdl.vendor_api.kp.launcher import install

    install()
