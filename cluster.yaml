# An autoscaling Ray cluster on AWS. Fill in the four REPLACE values, then run from this directory:
#   ray up cluster.yaml && ray dashboard cluster.yaml
# deploy/crontab runs deploy/inspection.yaml on it every night.
# See docs/deployment.md. This file is validated against Ray's schema, but is untested on AWS.
cluster_name: defectray
auth_mode: token
max_workers: 12
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 2}  # 2 of 4 CPUs; the others are reserved for Ray and the driver
    node_config:
      InstanceType: m6a.xlarge
      IamInstanceProfile: {Name: REPLACE-head-profile}  # deploy/iam-head.json and deploy/iam-storage.json
      <<: &common_node_config
        ImageId: REPLACE-ami  # Ubuntu 24.04 with the NVIDIA driver, such as the Deep Learning Base AMI
        SecurityGroupIds: [REPLACE-security-group]  # Ray's default group opens SSH to 0.0.0.0/0
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 120, VolumeType: gp3, Encrypted: true}}
  cpu:
    min_workers: 0
    max_workers: 10
    resources: {CPU: 16}
    node_config:
      <<: *common_node_config
      InstanceType: c6a.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: &worker_profile {Name: REPLACE-worker-profile}  # deploy/iam-storage.json only
  gpu:
    min_workers: 0
    max_workers: 2
    resources: {CPU: 16, GPU: 1}
    node_config:
      <<: *common_node_config
      InstanceType: g6.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: *worker_profile

file_mounts:
  ~/defectray/defectray: ./defectray
  ~/defectray/jobs: ./jobs
  ~/defectray/deploy: ./deploy
  ~/defectray/pyproject.toml: ./pyproject.toml
  ~/defectray/README.md: ./README.md

setup_commands:
  # A new instance runs apt itself. `update` has no option to wait for its lock.
  - timeout 600 sh -c 'until sudo apt-get update -q; do sleep 5; done'
  - sudo apt-get -o DPkg::Lock::Timeout=600 install -qy python3-venv
  - python3 -m venv ~/uv && ~/uv/bin/pip install -q uv  # uv installs a newer Python than Ubuntu provides
  # Ray refuses a worker whose Python differs from the head's, even in the patch number.
  - ~/venv/bin/python -V | grep -qx 'Python 3.14.8' || ~/uv/bin/uv venv -q --clear --seed --python 3.14.8 ~/venv
  - ~/venv/bin/pip install -q -c ~/defectray/deploy/constraints.txt ~/defectray
  - grep -q venv/bin ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_USAGE_STATS_REPORT_URL=disabled:// ray start --head --port=6379 --disable-usage-stats
    --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
