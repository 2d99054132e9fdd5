"""What the commands tell someone who is setting Raccoon up, where the next step is easy to get wrong."""


def test_up_and_status_give_the_status_page_as_a_link(cluster):
    link = f"http://{cluster.client.status()['endpoints']['web']}/"
    assert f"the status page is at {link}\n" in cluster.run("raccoon", "up").stderr
    assert f"Status page  {link}\n" in cluster.run("raccoon", "status").stdout


def test_up_tells_root_that_it_did_not_start_the_stopped_system_instance(sandbox):
    site = sandbox.site
    site.run("mount", "-t", "tmpfs", "none", "/var/lib")
    site.run("mkdir", "/var/lib/raccoon")
    site.env["XDG_STATE_HOME"] = str(site.home)
    del site.env["RACCOON_HOME"]
    site.home = site.home / "raccoon"
    said = site.run("raccoon", "up").stderr
    assert "not the system's" in said and "does not read /etc/raccoon/raccoon.yaml" in said


def test_config_says_when_a_unit_is_for_the_personal_instance(site):
    personal = {"XDG_STATE_HOME": str(site.home), "RACCOON_HOME": str(site.home / "raccoon")}
    printed = site.run("raccoon", "config", "systemd", env=personal)
    assert "systemctl --user" in printed.stdout and "run `raccoon down` before you start it" in printed.stderr
    assert site.run("raccoon", "config", "systemd").stderr == ""


def test_config_says_when_maui_could_not_connect(site):
    assert "says `scheduler: maui`" in site.run("raccoon", "config", "maui").stderr
    site.configure("scheduler: maui\n")
    assert site.run("raccoon", "config", "maui").stderr == ""
