apiVersion: v2
name: sandfleet
description: A control plane for fleets of code sandboxes
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
