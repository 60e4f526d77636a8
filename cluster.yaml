# An autoscaling cluster on AWS. docs/clusters.md says how to start and use it.
# Replace every value that holds CHANGE-ME. No cloud has run this file.
cluster_name: raysod
auth_mode: token
max_workers: 150
upscaling_speed: 4
idle_timeout_minutes: 2

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # No work is placed here: it runs Ray and each job's driver.
    resources: {CPU: 0}
    node_config:
      InstanceType: r6i.xlarge
      <<: &every-node
        # An Ubuntu image with NVIDIA's driver, such as AWS's Deep Learning Base GPU AMI.
        ImageId: ami-CHANGE-ME
        # Ray's own group would open SSH to the world. Give one that admits only its own
        # members, and SSH from your address.
        SecurityGroupIds: [sg-CHANGE-ME]
        SubnetIds: [subnet-CHANGE-ME]
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  cpu:
    # Reading slides, searches and exports.
    min_workers: 0
    max_workers: 50
    resources: {CPU: 16}
    labels: {ray.io/node-group: cpu}
    node_config:
      InstanceType: m7i.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      <<: *every-node
  gpu:
    # Encoders and training.
    min_workers: 0
    max_workers: 100
    resources: {CPU: 4, GPU: 1}
    # So that the autoscaler starts none of these for work that keeps off GPU nodes.
    labels: {ray.io/node-group: gpu}
    node_config:
      InstanceType: g6.xlarge
      InstanceMarketOptions: {MarketType: spot}
      <<: *every-node

# raysod's code travels with each job; the nodes need only what it depends on.
file_mounts:
  ~/raysod/pyproject.toml: pyproject.toml

setup_commands:
  - >-
    test -x ~/uv/uv ||
    curl -LsSf https://astral.sh/uv/0.14.1/install.sh | env UV_UNMANAGED_INSTALL="$HOME/uv" sh
  - test -d ~/venv || ~/uv/uv venv --python 3.14.8 ~/venv
  - grep -q venv/bin ~/.bashrc || echo 'export PATH="$HOME/venv/bin:$PATH"' >> ~/.bashrc
  # With the date, a node that starts next month gets the packages that the head has.
  - >-
    ~/uv/uv pip install --python ~/venv --exclude-newer 2027-01-10 -r ~/raysod/pyproject.toml
    ray==2.61.0 torch==2.16.0 torchvision==0.29.2 boto3
head_setup_commands: []
worker_setup_commands: []

# The dashboard listens on the head alone; `ray dashboard cluster.yaml` is the tunnel to it.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --object-manager-port=8076
    --autoscaling-config=~/ray_bootstrap_config.yaml --dashboard-host=127.0.0.1
    --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
