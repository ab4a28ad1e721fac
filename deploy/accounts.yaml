# Service accounts for the pods of rayjob.yaml. Attach iam-storage.json to the role.
# The annotation is specific to EKS; elsewhere, provide S3 credentials through your platform.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: defectray-head
  annotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::REPLACE-account:role/REPLACE-worker-role"}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: defectray-worker
  annotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::REPLACE-account:role/REPLACE-worker-role"}
