# What the nightly job inspects; see docs/stations.md. Fill in the bucket, and add a station for each camera.
archive: s3://REPLACE-bucket/archive
results: s3://REPLACE-bucket/results
report: s3://REPLACE-bucket/report
stations:
  - name: main
    glob: '**'
    model: s3://REPLACE-bucket/models/v1
