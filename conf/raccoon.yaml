# Example settings. Every key has a default, so an empty file works too; docs/settings.md lists them all.
#
#   the system's instance   /etc/raccoon/raccoon.yaml
#   a personal instance     ~/.config/raccoon/raccoon.yaml
#   RACCOON_HOME=DIR        DIR/raccoon.yaml
#
# After a change: raccoon check && raccoon reload

cluster: lab

# Who decides when and where jobs start: builtin, or maui.
scheduler: builtin

# Users, and groups as "@name", who may change any job or node. Root always may.
# administrators: ["@clusteradmins"]

# The nodes that get jobs. Left out: this machine alone.
nodes:
  - names: n[0-3]
    transport: local      # parts of the master itself; ssh for real machines (docs/cluster.md)
    cpus: 2               # left out: as measured
    properties: [fast]    # for cmsubmit -l nodes=2:fast

queues:
  batch:
    default: true
    max_time: 24h         # a time always has a unit: 90s, 45m, 2h30m, 7d
  short:
    max_time: 30m

# Between TERM and KILL, when a job is cancelled or reaches a limit.
kill_grace: 10s

# After KILL, how long a job's processes may take to go before their node is drained.
# kill_timeout: 2m

# Run every job's program on its first node, where it outlasts a reboot of the master. Left out: on the master.
# on_node: true

# Where each job's own directory, $RACCOON_SCRATCH, is made. It must exist on the nodes and on the master.
# scratch: /tmp

# How long finished jobs stay in the database.
keep_history: 400d

supermon:
  interval: 15s
  # mon or supermon servers to poll, beyond the nodes' own daemons.
  # sources: ["127.0.0.1:2709"]

# Where gmetad polls. `raccoon config gmetad` prints its side.
ganglia:
  listen: 127.0.0.1:8649

# The status page, and Prometheus's /metrics. Left out: a free port, which `raccoon status` shows.
web:
  listen: 127.0.0.1:8680

# Where Maui connects, under `scheduler: maui`. `raccoon config maui` prints its side.
wiki:
  listen: 127.0.0.1:7321
  # user: maui            # the account that Maui runs as; left out: the daemon's own

# Left empty: the system's sendmail, if there is one.
mail:
  # smtp: 127.0.0.1:25
  # from: raccoon@lab.example
  # domain: lab.example   # mail for the user ann goes to ann@lab.example
